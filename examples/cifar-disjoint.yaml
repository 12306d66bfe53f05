# CIFAR-10 in two tasks of five classes, as in the IMM paper, with the small CNN.
# Put the images beside this file, as cifar10/train/CLASS/*.png and cifar10/test/CLASS/*.png.
tasks: {source: ./cifar10, split: 2}
model: {name: cnn, head: fixed}
training: {epochs: 8, batch_size: 64}
learners: [weight, l2+drop]
statistics: {examples: 500}
merges: [none, mean, mode]
tune: [alpha]
alpha_sweep: [0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
