cubist_add_module(thread
  INTERFACES
    thread.cppm
    core/bundle.cppm core/call_site.cppm core/expansion.cppm core/handle.cppm core/hooks.cppm
    core/size.cppm
    values/bits.cppm values/fields.cppm values/functions.cppm values/line.cppm values/math.cppm
    values/staged.cppm values/value.cppm values/var.cppm
    memory/any_tensor.cppm memory/atomics.cppm memory/element.cppm memory/pointer.cppm
    memory/tensor.cppm memory/tensor_tile.cppm memory/virtual_tensor.cppm
    hardware/barriers.cppm hardware/copies.cppm hardware/inline_ptx.cppm
    hardware/tensor_cores.cppm hardware/tensor_map.cppm hardware/warp.cppm
    program/control.cppm program/expand.cppm program/scope.cppm program/signature.cppm
    program/spec.cppm
  SOURCES
    core/any_value.cpp core/bundle.cpp core/expansion.cpp core/hooks.cpp core/recorder.cpp
    core/guarded_division.cpp core/promises.cpp core/size.cpp core/variable.cpp
    values/bits.cpp
    core/handle.cpp core/literals.cpp core/promotion.cpp values/fields.cpp
    memory/access.cpp memory/atomics.cpp memory/pointer.cpp memory/tile_place.cpp memory/views.cpp
    hardware/barriers.cpp hardware/copies.cpp hardware/inline_ptx.cpp hardware/tensor_cores.cpp
    hardware/tensor_map.cpp hardware/warp.cpp
    program/completion.cpp program/control.cpp program/expand.cpp program/names.cpp program/scope_launch.cpp
    program/scope_memory.cpp program/scope_statements.cpp program/signature.cpp program/spec.cpp
  IMPORTS cubist::ir cubist::runtime cubist_hana)
