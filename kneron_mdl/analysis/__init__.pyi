from .benchmarking import measure as measure
from .differences import Difference as Difference
from .differences import diff as diff
from .estimation import estimate as estimate
from .inspection import describe as describe
from .validation import Validation as Validation
from .validation import validate as validate
