"""What a model is: its files, tokenizer, adapters, and its skeleton without weights.

`hub` finds the files and `opened` reads them. `skeleton` builds the model on the meta device, with `lora`,
`quantized` and `tower`. `initial_weights` says what fills it, and `forward` runs it.
"""
