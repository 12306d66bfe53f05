# auto beside its controls and mode-IMM: the CNN from scratch over five tasks of CIFAR-10, with one shared head.
# Expects cifar10/train/CLASS/*.png and cifar10/test/CLASS/*.png beside this file.
tasks: {source: ./cifar10, split: 5}
model: cnn
training: {epochs: 6, batch_size: 32}
learners: [auto, frozen, untrained, weight, joint]
statistics: {examples: 200}
merges: [mode]
matrix: false
seeds: [0, 1, 2]
