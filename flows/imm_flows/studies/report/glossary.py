"""What the names in a study's table mean, for someone who has not read the docs."""

from collections.abc import Iterable, Mapping

COLUMNS = {
    "learner": "How each task is trained.",
    "merge": "How the tasks' weights are combined into one model.",
    "tuned": "A setting was chosen on the earlier tasks' validation data, which someone who may not keep old data "
    "cannot do.",
    "variant": "The swept settings that set this row apart.",
    "accuracy %": "The final model's test accuracy, as a mean over tasks. Higher is better.",
    "forgetting %": "A task's best earlier accuracy less its final one, as a mean over all tasks but the last. "
    "Lower is better, and it is negative if the tasks improved.",
    "agreement %": "How often the model chooses the same one of the starting model's classes as the starting model.",
    "params": "The number of weights in the final model.",
    "stored": "The size of the weights and statistics that are stored for this row, including those that it shares.",
    "time": "The time that its steps took when they were computed, including those that it shares with other rows. "
    "Evaluation and the program's start-up are not counted.",
}
LEARNERS = {
    "auto": "Keeps the means and covariance of the classes' features, and classifies by linear discriminant "
    "analysis. When a task brings back known classes, it also trains on it and merges the weights by IMM.",
    "weight": "Weight transfer: each task starts from the last task's weights. With no merge this is fine-tuning.",
    "l2": "L2 transfer: weight transfer with a penalty on the squared distance from the last task's weights.",
    "drop": "Drop transfer: dropout in which a dropped unit falls back to the last task's weights.",
    "l2+drop": "L2 transfer and drop transfer together.",
    "ewc": "Elastic weight consolidation: a penalty on moving the weights that each earlier task depends on.",
    "online-ewc": "Elastic weight consolidation with one running penalty for all earlier tasks.",
    "lwf": "Learning without forgetting: the network is trained to keep its earlier outputs on the new task's inputs.",
    "progressive": "A progressive network: each task adds a network that reads the frozen ones before it.",
    "pathnet": "PathNet: each task searches for a path through a grid of modules, which is then frozen.",
    "joint": "A control that trains on all tasks at once, which takes the old data.",
    "frozen": "A control with auto's head, whose backbone stays as it was pretrained or as the first task left it.",
    "untrained": "A control with auto's head on a random backbone.",
}
MERGES = {
    "none": "There is no merge: the model is the last task's own weights.",
    "auto": "The merge that the learner auto chooses for itself.",
    "mean": "Mean-IMM: the average of the tasks' weights, in which task k has the mixing weight αₖ.",
    "mode": "Mode-IMM: an average in which each weight leans to the tasks that depend on it most, as measured by the "
    "Fisher information.",
    "cov": "Mode-IMM that uses the covariance of each layer's inputs, and so treats a layer's weights together.",
    "task-arithmetic": "The starting weights plus a scaled sum of the changes that the tasks made.",
    "ties": "Task arithmetic with only the largest changes, and only those that agree in sign.",
    "magmax": "Task arithmetic with only the largest change of each weight.",
}
SCENARIOS = {
    "class-incremental": "Tasks bring new classes, and the model must choose among all classes so far.",
    "domain-incremental": "Tasks have the same classes and different inputs.",
    "task-incremental": "Each task has its own outputs, and the model is told which task an example is from.",
}


def explained(names: Iterable[str], meanings: Mapping[str, str]) -> dict[str, str]:
    return {name: meanings.get(name, "This is the study's own code.") for name in names}
