"""ExHuBERT (Amiriparian et al., 2024), built from transformers' HuBERT modules so that no remote code runs."""

from typing import Any

from torch import Tensor, nn
from transformers.models.hubert.modeling_hubert import HubertConfig, HubertEncoderLayerStableLayerNorm, HubertModel

from affectnet.io.pretrained import TRUNCATION_KEY

BLOCK_COUNT = 48


class ExpandedBlock(HubertEncoderLayerStableLayerNorm):
    """A pre-norm transformer block followed by a linear gate, with an optional skip connection around both."""

    def __init__(self, config: HubertConfig, has_skip_connection: bool) -> None:
        super().__init__(config)
        self.gate_bb_linear = nn.Linear(config.hidden_size, config.hidden_size)
        self.has_skip_connection = has_skip_connection

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        gated = self.gate_bb_linear(super().forward(hidden_states, attention_mask, **options))
        return gated + hidden_states if self.has_skip_connection else gated


class ExHubertModel(HubertModel):
    """HuBERT with gated blocks, of which every second has a skip connection."""

    def __init__(self, config: HubertConfig) -> None:
        # The published code always builds 48 pre-norm blocks, regardless of its config.
        if not hasattr(config, TRUNCATION_KEY):
            config.num_hidden_layers = BLOCK_COUNT
        config.do_stable_layer_norm = True
        super().__init__(config)
        self.encoder.layers = nn.ModuleList(
            ExpandedBlock(config, has_skip_connection=index % 2 == 1) for index in range(config.num_hidden_layers)
        )
        self.post_init()
