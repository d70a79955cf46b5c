"""Import what the jobs of the built-in trainer need, so that the fork server can share it.

This includes the modules that torch and transformers import only on first use. Every
architecture shares most of BERT's imports.
"""

import accelerate  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.bert.modeling_bert  # noqa: F401
from transformers import (  # noqa: F401
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from cnli_study.model import fetch, finetuner  # noqa: F401

# The first call builds and caches the mappings of all architectures.
get_checkpoint_conversion_mapping("bert")
