# Ten pixel permutations of MNIST, learnt one after another with one shared head.
# It compares auto with a frozen backbone, a random backbone, L2 transfer with two merges and training on all tasks at once.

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
merges: [mode, cov]       # applies only to l2; the other learners bring their own merge or need none
matrix: false
seeds: [0, 1, 2]
