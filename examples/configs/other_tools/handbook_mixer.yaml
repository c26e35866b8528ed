# The alignment handbook's older form: the first rows of each source, then shuffled.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_mixer:
  ../../data/chats.jsonl: 1.0
  ../../data/math.jsonl: 0.29
dataset_splits: [train]
learning_rate: 2.0e-05
