import os

os.environ.update(
    PJRT_DEVICE="CPU",
    TPU_SKIP_MDS_QUERY="1",  # torch_xla's TPU code asks a cloud metadata address
    XLA_THREAD_POOL_SIZE="8",  # at least one thread for each replica
    XLA_ENABLE_PARAM_ALIASING="0",  # with aliasing, CPU replicas deadlock in the optimizer
    # The graphs are tiny, so optimising their machine code would take far longer than running it.
    XLA_FLAGS="--xla_backend_optimization_level=0",
)
