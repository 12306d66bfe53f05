# The small CNN learns five tasks of CIFAR-10 from scratch, with one shared head.
# It compares auto with a frozen backbone, a random backbone, mode-IMM and training on all tasks at once.
# Put the images beside this file, as cifar10/train/CLASS/*.png and cifar10/test/CLASS/*.png.
tasks: {source: ./cifar10, split: 5}
model: cnn
training: {epochs: 6, batch_size: 32}
learners: [auto, frozen, untrained, weight, joint]
statistics: {examples: 200}
merges: [mode]
matrix: false
seeds: [0, 1, 2]
