from openset_oracle.extraction.new_images import encode_images as encode_images
from openset_oracle.extraction.pipeline import extract as extract
from openset_oracle.training.run import train as train
from openset_oracle.training.weights import load_model as load_model
