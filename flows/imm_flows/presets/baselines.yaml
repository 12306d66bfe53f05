# Every learner on task-incremental split MNIST, with the settings of Hsu et al. (2018).
# For the class-incremental scenario, remove progressive and pathnet, and set head to growing.
# For the domain-incremental one, also set shared_labels to true.

tasks:
  source: mnist
  split: 5
  shared_labels: false

model:
  name: mlp
  options: {hidden: [400, 400], input_dropout: 0, dropout: 0}
  head: per-task          # each task has its own outputs, and its identity is known at test time

training:
  epochs: 4
  batch_size: 128
  optimizer: adam
  learning_rate: 0.001

learners: [weight, l2, drop, l2+drop, ewc, online-ewc, lwf, progressive, pathnet, auto, frozen, untrained, joint]
merges: [none]
transfer:
  ewc: 100000             # tuning tries the powers of ten around each learner's strength
tune: [strength]
budget: 3
seeds: [0]
