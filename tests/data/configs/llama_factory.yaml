### model
model_name_or_path: example/tiny

### method
stage: sft
do_train: true
finetuning_type: lora
use_galore: false

### train
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 3.0e-3
weight_decay: 0.2
num_train_epochs: 3.0
lr_scheduler_type: cosine
warmup_ratio: 0.25
bf16: true
resume_from_checkpoint: null
