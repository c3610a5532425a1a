# Goes on from the weights in --init_from, on your own pictures. Their sizes, input, decoder, mask ratio and targets
# stay as they are, and the rate is two thirds of the paper's. It has been checked for a few steps, and not tuned.
task: pretrain
method: mae
global_batch_size: 32
batch_size: 32
epochs: 20
warmup_epochs: 2
blr: 1.0e-4
generated_length: 256
