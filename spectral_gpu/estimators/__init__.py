"""The estimators, in scikit-learn's style."""
