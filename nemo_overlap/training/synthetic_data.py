"""Synthetic tokens for a run that saves."""

from nemo.collections import llm


class ResumableMockData(llm.MockDataModule):
    """Goes on where the checkpoint left off. Saved jobs name this class.

    NeMo's would start again from its first sample, and the loss would drop on tokens that the model has seen.
    A ramp of the batch size is not restored.
    """

    def state_dict(self) -> dict[str, int]:
        steps = self.trainer.global_step - self.data_sampler.init_global_step
        return {"consumed_samples": self.data_sampler.compute_consumed_samples(steps), "step": self.trainer.global_step}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.data_sampler.init_consumed_samples = state_dict["consumed_samples"]
        self.data_sampler.init_global_step = state_dict["step"]
