"""Attempt a fine-tune once per injected fault, each in a new process, and print the exit codes.

Usage: python faulty_job.py JOB_SPEC FAULT_TYPE:TRIGGER...
"""

import io
import json
import os
import signal
import sys

import torch
from transformers import BertForSequenceClassification

from cnli_study.base.errors import StudyError
from cnli_study.jobs.dispatch import run_job
from cnli_study.model import finetuner  # noqa: F401 (imported once, before forking)
from cnli_study.model.step import TrainStep


def inject_fault(fault_type, trigger):
    """Patch this process so that it receives a signal during the fine-tune.

    Args:
        fault_type: "step" sends SIGKILL before a step, and "term" sends SIGTERM. "save" sends
            SIGKILL while the resume file is written, and "checkpoint" while a checkpoint is.
        trigger: The step index, or the number of the save counted from 1. "checkpoint" ignores it.
    """
    original_run, original_save, save_calls = TrainStep.run, torch.save, []

    def send_signal_and_run(self, step):
        if step == trigger:
            signal.raise_signal(signal.SIGKILL if fault_type == "step" else signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)  # SLURM sends SIGTERM twice.
        original_run(self, step)

    def save_truncated_state(state, file):
        save_calls.append(None)
        original_save(state, buffer := io.BytesIO())
        file.write(buffer.getvalue()[: 5000 if len(save_calls) == trigger else None])
        file.flush()
        if len(save_calls) == trigger:
            signal.raise_signal(signal.SIGKILL)

    def save_partial_checkpoint(self, checkpoint_directory, **_):
        self.config.save_pretrained(checkpoint_directory)
        signal.raise_signal(signal.SIGKILL)

    if fault_type == "save":
        torch.save = save_truncated_state
    elif fault_type == "checkpoint":
        BertForSequenceClassification.save_pretrained = save_partial_checkpoint
    else:
        TrainStep.run = send_signal_and_run


for fault in sys.argv[2:]:
    if child_pid := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), flush=True)
        continue
    fault_type, trigger = fault.split(":")
    inject_fault(fault_type, int(trigger))
    try:
        run_job("finetune", json.loads(sys.argv[1]))
    except StudyError:
        os._exit(1)
    os._exit(0)
