# Ten pixel permutations of MNIST with one shared head: auto beside its controls, mode-IMM and cov.

tasks:
  source: mnist
  permutations: 10

model:
  name: mlp               # the paper's 784-800-800 perceptron
  options: {dropout: 0.1}

training:
  epochs: 7
  batch_size: 256
  learning_rate: 0.003

learners: [auto, frozen, untrained, l2, joint]
transfer:
  l2: 0.0001
merges: [mode, cov]       # for l2; the others bring their own or need none
matrix: false
seeds: [0, 1, 2]
