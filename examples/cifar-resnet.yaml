# A pretrained ResNet-18 learns five tasks of CIFAR-10, with a head for each task.
# It runs twice: once each task updates BatchNorm's statistics and the merge matches them, and once they stay frozen.
# Put the images beside this file, as cifar10/train/CLASS/*.png and cifar10/test/CLASS/*.png.
tasks: {source: ./cifar10, split: 5, image_size: 64, max_per_class: 300}
model: {name: resnet18.a1_in1k, pretrained: true, head: per-task}
training: {epochs: 2, batch_size: 32, learning_rate: 0.0003, batch_norm: [match, freeze]}
learners: [weight]
statistics: {examples: 200}
merges: [none, mean, mode]
matrix: false
