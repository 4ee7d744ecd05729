"""Pretrained Transformers by name: embeddings, classes, entities, answers and generation, with fine-tuning."""

from ag.backend import exports
from nn.pretrained.answerer import Answerer as Answerer
from nn.pretrained.batches import Tokens as Tokens
from nn.pretrained.classifier import Classifier as Classifier
from nn.pretrained.embedder import Embedder as Embedder
from nn.pretrained.generator import Generator as Generator
from nn.pretrained.lora import add_lora as add_lora
from nn.pretrained.lora import merge_lora as merge_lora
from nn.pretrained.mask_filler import MaskFiller as MaskFiller
from nn.pretrained.model import Model as Model
from nn.pretrained.peft import load_adapter as load_adapter
from nn.pretrained.peft import save_adapter as save_adapter
from nn.pretrained.tagger import Tagger as Tagger
from nn.pretrained.zero_shot import ZeroShot as ZeroShot

exports.publish(__name__)
