# A table whose classes arrive one group at a time. Make wine.csv beside this file with:
# python -c "from sklearn.datasets import load_wine; load_wine(as_frame=True).frame.to_csv('wine.csv', index=False)"
tasks: {source: wine.csv, label: target, split: [[0, 1], [2]]}
model: {options: {hidden: [64]}}
training: {epochs: 30, batch_size: 16}
learners: [auto, weight, joint]
merges: [none, mode]
seeds: [0, 1, 2]
