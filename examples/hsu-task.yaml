# Task-incremental split MNIST, with the settings of Hsu et al. (2018).
# Each task has its own outputs, and the model is told which task an example is from.
tasks: {source: mnist, split: 5}
model: {name: mlp, options: {hidden: [400, 400], input_dropout: 0, dropout: 0}, head: per-task}
training: {epochs: 4, batch_size: 128, optimizer: adam, learning_rate: 0.001}
learners: [weight, ewc, online-ewc, lwf, joint]
transfer: {ewc: 100000}
tune: [strength]
budget: 3
merges: [none]
matrix: false
seeds: [0, 1, 2]
