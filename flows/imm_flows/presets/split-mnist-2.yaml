# MNIST's digits in 2 tasks with one shared head: auto beside its controls and mode-IMM.

tasks:
  source: mnist
  split: 2

model:
  name: mlp               # the paper's 784-800-800 perceptron

training:
  epochs: 8
  batch_size: 128
  learning_rate: 0.001

learners: [auto, frozen, untrained, weight, joint]
merges: [mode]            # for weight; the others bring their own or need none
seeds: [0, 1, 2]
