"""Whole epochs, samplers, evaluation, checkpoints and the import."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import equinox as eqx
import faiss
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from at_scale import clusters
from measuring import Case
from peers import DEVICE, tensor
from pytorch_metric_learning import losses, samplers
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN, FaissKNN
from torch import nn

import calibrax_fn as cfn

KEY, ADAMW, BATCH = jax.random.key(0), optax.adamw(1e-3), 128
CHANNELS = (1, 32), (32, 64), (64, 64)


def convnet():
    """Three 3 × 3 convolutions with BatchNorm and pooling, from each library's stock layers."""
    ours, theirs = [], []
    for into, out in CHANNELS:
        ours += [
            eqx.nn.Conv2d(into, out, 3, padding=1, use_bias=False, key=KEY),
            eqx.nn.BatchNorm(out, "batch", momentum=0.9, mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.MaxPool2d(2, 2),
        ]
        convolution = nn.Conv2d(into, out, 3, padding=1, bias=False)
        theirs += [convolution, nn.BatchNorm2d(out), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    ours += [eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(576, 128, key=KEY)]
    theirs = nn.Sequential(*theirs, nn.Flatten(), nn.Linear(576, 128))
    return eqx.nn.Sequential(ours), theirs.to(memory_format=torch.channels_last)


def epoch(name, models, shape, steps, proxies=False):
    """PyTorch has its data on the device, a fused optimiser and no data loader."""
    inputs = jax.random.normal(KEY, (BATCH * steps, *shape))
    labels = jnp.arange(len(inputs)) // 20
    sizes = int(labels.max()) + 1, 128
    params = cfn.init_proxies(*sizes, key=KEY) if proxies else None
    model, model_state = eqx.nn.make_with_state(lambda: models[0])()
    model_state = model_state if jax.tree.leaves(model_state) else None
    state = cfn.init_train_state(model, params, ADAMW, key=KEY, model_state=model_state)
    loss = cfn.arcface_loss if proxies else cfn.supcon_loss
    ours = cfn.make_train_epoch(loss, ADAMW, BATCH, sampler=cfn.class_balanced(4))

    net, x, y = models[1].to(DEVICE), tensor(inputs), tensor(labels).long()
    their_loss = (losses.ArcFaceLoss(*sizes) if proxies else losses.SupConLoss()).to(DEVICE)
    optimizer = torch.optim.AdamW([*net.parameters(), *their_loss.parameters()], fused=True)
    sampler = samplers.MPerClassSampler(np.asarray(labels), 4, BATCH, steps)

    def theirs():
        for rows in torch.tensor(list(sampler), device=DEVICE):
            optimizer.zero_grad()
            their_loss(net(x[rows]), y[rows]).backward()
            optimizer.step()

    return Case(f"{name}, {steps} steps", partial(ours, state, inputs, labels), {"PML": theirs})


def epochs():
    def linear():
        return eqx.nn.Linear(384, 128, key=KEY), nn.Linear(384, 128)

    def mlp():
        theirs = nn.Sequential(nn.Linear(384, 256), nn.ReLU(), nn.Linear(256, 128))
        return eqx.nn.MLP(384, 128, 256, 1, key=KEY), theirs

    yield epoch("linear head, SupCon", linear(), (384,), 120)
    yield epoch("linear head, ArcFace", linear(), (384,), 120, proxies=True)
    yield epoch("MLP head, SupCon", mlp(), (384,), 120)
    yield epoch("Omniglot CNN, SupCon", convnet(), (1, 28, 28), 15)


def flat_index(emb):
    index = faiss.IndexFlatIP(emb.shape[1])
    index.add(emb)
    return index.search(emb, 10)


def evaluation():
    def pml(emb, labels, include, knn, k):
        calculator = AccuracyCalculator(include, k=k, knn_func=knn)
        return partial(calculator.get_accuracy, tensor(emb), tensor(labels))

    def ours(*arguments, include):
        return partial(cfn.retrieval_metrics, *arguments, include=include, progress=False)

    large, small = clusters(20_000, 4_000), clusters(5_000, 1_000)
    search = {"faiss": partial(flat_index, large[0])}
    yield Case("top_k, 20,000 items", partial(cfn.top_k, large[0], large[0]), search, jit=False)
    theirs = "precision_at_1", "r_precision", "mean_average_precision_at_r"
    searches = {"faiss": FaissKNN(), "torch": CustomKNN(CosineSimilarity(), batch_size=256)}
    peers = {f"PML, {k}": pml(*large, theirs, knn, "max_bin_count") for k, knn in searches.items()}
    shallow = ours(*large, include=("recall@1", "r_precision", "map@r"))
    yield Case("recall@1, R-precision, MAP@R, 20,000 items", shallow, peers, jit=False)
    peers = {
        f"PML, {k}": pml(*small, ("mean_average_precision",), knn, None)
        for k, knn in searches.items()
    }
    yield Case("mAP, 5,000 items", ours(*small, include=("map",)), peers, jit=False)


def the_rest():
    labels = np.arange(100_000) // 20
    sample = partial(cfn.class_balanced(4), size=len(labels), batch_size=BATCH)
    theirs = partial(list, samplers.MPerClassSampler(labels, 4, BATCH, -(-len(labels) // BATCH)))
    yield Case("class_balanced, 100,000", partial(sample, KEY, labels), {"PML": theirs}, jit=False)

    scratch = tempfile.TemporaryDirectory()
    state = cfn.init_train_state(eqx.nn.MLP(1024, 128, 1024, 8, key=KEY), None, ADAMW, key=KEY)
    tensors = [tensor(x) for x in jax.tree.leaves((state.model, state.opt_state))]

    def at(name, function):
        return lambda: function(Path(scratch.name) / name)

    save, their_save = partial(cfn.save_checkpoint, state=state), partial(torch.save, tensors)
    save, their_save = at("ours", save), at("theirs", their_save)
    save(), their_save()
    yield Case("save 100 MB", save, {"PyTorch": their_save}, jit=False)
    load = at("ours", partial(cfn.load_checkpoint, like=state))
    yield Case("load 100 MB", load, {"PyTorch": at("theirs", torch.load)}, jit=False)

    def importing(module):
        return partial(subprocess.run, [sys.executable, "-c", f"import {module}"], check=True)

    peers = {"PML": importing("pytorch_metric_learning.losses")}
    yield Case("import", importing("calibrax_fn"), peers, jit=False)


GROUPS = {"Epochs": epochs, "Evaluation": evaluation, "Samplers, checkpoints, import": the_rest}
