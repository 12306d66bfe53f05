# A pretrained ResNet-18 learns five tasks of CIFAR-10, with one shared head.
# It compares auto with a frozen backbone, a random backbone, mode-IMM and training on all tasks at once.
# Put the images beside this file, as cifar10/train/CLASS/*.png and cifar10/test/CLASS/*.png.
tasks: {source: ./cifar10, split: 5, image_size: 64, max_per_class: 500}
model: {name: resnet18.a1_in1k, pretrained: true}
training: {epochs: 2, batch_size: 32}
learners: [auto, frozen, untrained, weight, joint]
statistics: {examples: 32}
merges: [mode]
matrix: false
seeds: [0, 1, 2]
