"""What opdeck costs apart from its kernels' time."""

from . import building, calls, scaling, slides, threads

COSTS = {
    "calls": (calls.tiny_call, calls.new_shapes, calls.start_up),
    "scaling": (scaling.scratch, scaling.time, scaling.scattered_boxes),
    "threads": (threads.busy_cores, threads.taking_turns, threads.interruption),
    "dask": (slides.slides,),
    "building": (building.build,),
}
