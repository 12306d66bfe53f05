"""The default method: a learner, a merge and a head that need no old data and no tuning."""
