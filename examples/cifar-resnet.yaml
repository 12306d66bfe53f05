# A pretrained ResNet-18 over five tasks of CIFAR-10, with BatchNorm's statistics matched and frozen.
# Expects cifar10/train/CLASS/*.png and cifar10/test/CLASS/*.png beside this file.
tasks: {source: ./cifar10, split: 5, image_size: 64, max_per_class: 300}
model: {name: resnet18.a1_in1k, pretrained: true, head: per-task}
training: {epochs: 2, batch_size: 32, learning_rate: 0.0003, batch_norm: [match, freeze]}
learners: [weight]
statistics: {examples: 200}
merges: [none, mean, mode]
matrix: false
