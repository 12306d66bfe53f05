# MNIST's digits in 5 tasks, learnt one after another with one shared head.
# It compares auto with a frozen backbone, a random backbone, mode-IMM and training on all tasks at once.

tasks:
  source: mnist
  split: 5

model:
  name: mlp               # the paper's 784-800-800 perceptron

training:
  epochs: 8
  batch_size: 128
  learning_rate: 0.001

learners: [auto, frozen, untrained, weight, joint]
merges: [mode]            # applies only to weight; the other learners bring their own merge or need none
seeds: [0, 1, 2]
