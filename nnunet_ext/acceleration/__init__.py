"""The same function and the same weights, computed faster.

``patching`` replaces the ``forward`` of a network's modules with the implementations in ``ops`` that ``registry``
selects for an ``AccelerationConfig``. ``autotune`` checks the result against the reference path, which is the unpatched
network under torch's autocast.
"""
