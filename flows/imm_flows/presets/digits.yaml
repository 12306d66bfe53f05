# Digits 0-4, then 5-9, from scikit-learn's 8x8 images. Offline, and under a minute.
# Run it with `imm run FILE`. Paths are relative to this file.

tasks:
  source: digits          # or mnist, fashion-mnist, cifar10, cifar100, a folder, a table, file.py:factory
  split: 2                # a number of tasks, or each task's classes: [[0, 1, 2], [3, 4]]
  validation: 0.1         # the share of the training data that is held out for tuning

model:
  name: mlp               # or cnn, a torchvision or timm name, file.py:factory
  options: {hidden: [256, 256]}
  head: fixed             # growing, fixed or per-task

training:
  epochs: 20
  batch_size: 32
  optimizer: sgd          # sgd or adam
  learning_rate: 0.1      # a list of values sweeps it

learners: [weight, l2, auto]    # also: drop, l2+drop, ewc, online-ewc, lwf, frozen, untrained, joint
transfer:
  l2: 0.01                # λ: how strongly L2 transfer holds the weights near the last task's

merges: [none, mean, mode]      # also: cov, task-arithmetic, ties, magmax
alpha: equal              # or the last task's weight, or a weight for each task
seeds: [0, 1, 2]
