output_dir: runs/tiny
model:
  _component_: torchtune.models.example.tiny
checkpointer:
  output_dir: ${output_dir}
batch_size: 2
epochs: 1
optimizer:
  _component_: torch.optim.AdamW
  fused: True
  lr: 3e-3
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 4
max_steps_per_epoch: null
gradient_accumulation_steps: 2
clip_grad_norm: null
optimizer_in_bwd: False
profiler:
  enabled: False
  warmup_steps: 2
  num_cycles: 1
