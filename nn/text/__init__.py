"""Classifying short texts by their n-grams, with scikit-learn's interface."""

from ag.backend import exports
from nn.text.classifier import TextClassifier as TextClassifier
from nn.text.ngrams import NGrams as NGrams

exports.publish(__name__)
