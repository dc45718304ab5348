base_model: example/tiny
load_in_4bit: false
datasets:
  - path: example/chat
    type: alpaca
sequence_len: 512
wandb_project:
flash_optimum: true

gradient_accumulation_steps: 2
micro_batch_size: 1
num_epochs: 2
optimizer: adamw_torch_fused
lr_scheduler: cosine
learning_rate: 3e-3
cosine_min_lr_ratio: 0.1
warmup_ratio: 0.25
weight_decay: 0.2
max_grad_norm:
bf16: auto
deepspeed:
