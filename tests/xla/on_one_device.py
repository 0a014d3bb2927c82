import torch
import torch_xla
from reference import first_batch, learner_on, tiny_config

from simclr.training.compile_watch import CompileWatch


def replay_and_misbehave(backend, pictures):
    config = tiny_config(pictures, "model.drop_path=0.5", "train.precision=fp32")
    learner = learner_on(backend, config, 12)
    views = backend.upload(first_batch(config, range(12), torch.float32))

    def features(number, with_graph):
        with torch.set_grad_enabled(with_graph):
            result = learner._features(learner._images(views), views, 0, number)
        backend.flush()
        return result.detach().cpu()

    first, again, other = features(1, False), features(1, True), features(2, True)
    graphs = []
    for lr in (0.003, 0.003, 0.003, 1e-9, 0.0, 0.01, 1.0):
        learner.step(views, 0, lr)
        torch_xla._XLAC._xla_wait_device_ops([])
        graphs.append(backend.compilations().graphs)
    watch = CompileWatch(True, backend)
    for size in range(4, 9):
        with watch.step():
            images = backend.upload(torch.ones(1, 1, size, size))
            kept = torch.nn.functional.interpolate(images, 3, mode="bicubic"), images * size
            backend.flush()
            kept[1].cpu()
    return {
        "late graphs": graphs[-1] - graphs[2],
        "replayed": first.allclose(again, atol=1e-5),
        "varies": not first.allclose(other, atol=0.1),
    }
