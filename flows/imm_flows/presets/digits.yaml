# Digits 0-4 and then 5-9, from scikit-learn's 8x8 images. It needs no download.
# Run it with `imm run FILE`. Paths are relative to this file.

tasks:
  source: digits          # or mnist, fashion-mnist, cifar10, cifar100, a folder, a table, file.py:factory
  split: 2                # a number of tasks, or each task's classes: [[0, 1, 2], [3, 4]]
  validation: 0.1         # the share of the training data that is held out for tuning

model:
  name: mlp               # or cnn, a torchvision or timm name, file.py:factory
  options: {hidden: [256, 256]}
  head: fixed             # all outputs exist from the start; or growing, or per-task

training:
  epochs: 20
  batch_size: 32
  optimizer: sgd          # sgd or adam
  learning_rate: 0.1      # give a list to run the study with each value

# A learner decides how each task is trained. weight starts from the last task's weights, l2 also keeps
# close to them, and auto is the default method, which brings its own merge.
learners: [weight, l2, auto]    # also: drop, l2+drop, ewc, online-ewc, lwf, frozen, untrained, joint
transfer:
  l2: 0.01                # λ: how strongly L2 transfer holds the weights near the last task's

# A merge combines the tasks' weights. none keeps the last task's, and mean and mode are the IMM paper's.
merges: [none, mean, mode]      # also: cov, task-arithmetic, ties, magmax
alpha: equal              # the tasks' weights in a merge: or one number for the last task, or a list
seeds: [0, 1, 2]
