from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from imm.methods.auto.method import Auto


def gaussians(classes, count, seed=0, apart=0.8, shares=None):
    """A table of overlapping classes in 8 columns near 50 ± 10. The classes are the same for every seed."""
    centres, random = apart * np.random.default_rng(100).normal(size=(classes, 8)), np.random.default_rng(seed)
    labels = random.choice(classes, count, p=shares) if shares else random.permutation(np.arange(count) % classes)
    values = 50 + 10 * (centres[labels] + random.normal(size=(count, 8)))
    return pd.DataFrame(values.round(3)).add_prefix("x").assign(label=[f"c{label}" for label in labels])


@pytest.fixture
def narrow_features(monkeypatch):
    """Factorising the covariance of the usual thousands of features would take most of a test's time."""
    usual = Auto.features
    monkeypatch.setattr(Auto, "features", lambda method: replace(usual(method), cosine_width=1024, stage_width=128))
