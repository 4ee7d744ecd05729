"""The families of models, by the `model_type` in config.json."""

from nn.pretrained.families.bart import Bart
from nn.pretrained.families.bert import Bert
from nn.pretrained.families.distilbert import DistilBert
from nn.pretrained.families.family import Family
from nn.pretrained.families.gpt2 import GPT2
from nn.pretrained.families.mpnet import MPNet
from nn.pretrained.families.roberta import Roberta, XLMRoberta
from nn.pretrained.families.t5 import T5

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": XLMRoberta,
    "mpnet": MPNet,
    "bart": Bart,
    "t5": T5,
    "gpt2": GPT2,
}
