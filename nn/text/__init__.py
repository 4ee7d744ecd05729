"""Classifying short texts by their n-grams, with scikit-learn's interface."""

from nn.text.classifier import TextClassifier
from nn.text.ngrams import NGrams

__all__ = ["NGrams", "TextClassifier"]
