# A project: one served model, kept up to date with `imm update FILE`.
# Only name and inbox are needed. Paths are relative to this file.

name: my-classifier       # the registered model
inbox: inbox              # each batch in it is a folder of class folders, or a table of features or text

# model:                  # by default a pretrained network for images or text, and an MLP for tables
#   name: net.py:make     # or mlp, cnn, a torchvision or timm name
#   checkpoint: best.pt   # or `pretrained: true`
#   classes: [cat, dog]   # the checkpoint's outputs; the first batch needs examples of each, or they are lost
# method: auto            # or frozen; or mean, mode or cov, with `learner: l2+drop` if you like
# label: label            # a table's label column
# ignore: [id]            # a table's columns that are not features
# columns: {zip: category}  # how to read a column: number, category, date, text or ignore
# classes: ["NULL"]       # labels that are real classes, although they look missing
# rename: {tulpi: tulip}  # labels to read as another class
# device: cpu             # for training, `imm predict` and the registered model
# holdout: holdout        # labelled examples that you keep; without them the gate estimates earlier classes

settle_seconds: 60        # a batch with a file modified more recently is left for the next run

auto:
  decay: 1.0              # below 1, older evidence fades at each batch: for drifting data
  priors: seen            # or equal, to find rare classes more often

training:
  epochs: 5

gate:
  margin: 0.1             # the least lead over guessing, among a batch's new classes
  max_forgetting: 0.05    # the most accuracy that any earlier class may lose, beyond chance
