cubist_add_module(ir
  INTERFACES
    base/base.cppm base/errors.cppm base/numbers.cppm base/options.cppm base/standard.cppm
    base/target.cppm base/text.cppm
    attributes.cppm binding.cppm ir.cppm kernel.cppm location.cppm opcode.cppm passes.cppm
    plan.cppm program.cppm residency.cppm semantics.cppm
    semantics/lanes.cppm simplify/facts.cppm simplify/steps.cppm verify/rules.cppm
  SOURCES
    base/numbers.cpp base/target.cpp
    binding.cpp kernel.cpp location.cpp opcode.cpp plan.cpp printer.cpp residency.cpp
    semantics/floats.cpp semantics/integers.cpp semantics/math.cpp semantics/semantics.cpp
    simplify/addresses.cpp simplify/builder.cpp simplify/compact.cpp simplify/dead_code.cpp
    simplify/facts.cpp simplify/fold.cpp simplify/identities.cpp simplify/intervals.cpp
    simplify/promises.cpp simplify/schedule.cpp simplify/simplify.cpp
    verify/matrices.cpp verify/memory.cpp verify/operations.cpp verify/plan.cpp
    verify/signatures.cpp verify/verify.cpp)
