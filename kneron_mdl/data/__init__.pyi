from .arrays import read_array as read_array
from .arrays import write_array as write_array
from .class_names import read_labels as read_labels
from .class_names import write_labels as write_labels
from .datasets import open_dataset as open_dataset
from .inputs import read_tensor as read_tensor
from .pictures import read_picture as read_picture
from .pictures import write_picture as write_picture
