# What editors and type checkers see of the names that __init__.py loads on first use.
from kneron_mdl._support.notices import KneronWarning as KneronWarning
from kneron_mdl.analysis.validation import validate as validate
from kneron_mdl.compiler.training.finetuning import finetune as finetune
from kneron_mdl.core.errors import CancelledError as CancelledError
from kneron_mdl.core.errors import DeadlineError as DeadlineError
from kneron_mdl.core.errors import DeviceError as DeviceError
from kneron_mdl.core.errors import Error as Error
from kneron_mdl.core.errors import FormatError as FormatError
from kneron_mdl.core.errors import InputError as InputError
from kneron_mdl.core.errors import StateError as StateError
from kneron_mdl.core.errors import UnsupportedError as UnsupportedError
from kneron_mdl.graph import Graph as Graph
from kneron_mdl.npu_sim import lift as lift
from kneron_mdl.parser import Model as Model
from kneron_mdl.parser import Nef as Nef
from kneron_mdl.parser import Tensor as Tensor
from kneron_mdl.parser import combine as combine
from kneron_mdl.parser import load as load
from kneron_mdl.runtime import Session as Session

__version__: str
