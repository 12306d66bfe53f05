"""The built-in data sets' names, which checking a study file needs without waiting for torch to load."""

TORCHVISION_CLASSES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
BUILT_IN = ("digits", *TORCHVISION_CLASSES)
