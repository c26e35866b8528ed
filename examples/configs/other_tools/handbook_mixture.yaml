# The alignment handbook's newer form: `weight` is a random share of that source.
dataset_mixture:
  datasets:
    - {id: ../../data/chats.jsonl, split: train, columns: [messages], weight: 0.5}
    - {id: ../../data/math.jsonl, split: train, weight: 0.25}
  seed: 0
  test_split_size: 0.1
num_train_epochs: 1
