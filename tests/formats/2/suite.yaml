checks:
  helpful: {command: eval-rm, model: train-rm, data: pairs.jsonl, probe_samples: 0, device: cpu}
