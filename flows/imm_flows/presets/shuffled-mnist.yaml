# MNIST, then two pixel permutations of it, with the IMM paper's settings (Lee et al. 2017).
# Run it with `imm run FILE`. MNIST is read from IMM_DATA_DIR, or downloaded.

tasks:
  source: mnist
  permutations: 3         # the first task is unshuffled
  validation: 0.0833      # 5,000 of the 60,000 training images, for tuning α

model:
  name: mlp
  options: {hidden: [800, 800], input_dropout: 0.2, dropout: 0.5, init_std: 0.1}
  head: fixed             # one shared output layer, with all ten outputs from the start

training:
  epochs: 60
  batch_size: 50
  optimizer: sgd
  learning_rate: 0.1

learners: [weight, l2, drop, l2+drop]
transfer:
  l2: 0.0001              # the strength λ of L2 transfer's penalty
  drop: 0.5               # the share of units that drop transfer drops

statistics:
  estimator: exact
  examples: null          # measure the Fisher on every training example

merges: [none, mean, mode]
alpha: equal
tune: [alpha]             # adds rows whose α is chosen on all tasks' validation data
seeds: [0]
