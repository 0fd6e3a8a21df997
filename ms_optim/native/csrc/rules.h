// The update rules. Each is one outer task of the pool. ms_optim/optimizers has their equations.
#pragma once

#include "plan.h"

namespace mso {

void update_adam(const Entry& entry, const AdamSettings& settings);
void update_lamb(const Entry& entry, const AdamSettings& settings);
void update_muon(const Entry& entry, const Matrix& matrix, const MuonSettings& settings);
// Only Muon's first stage, for a parameter whose matrices are gathered or split in the graph. It
// also follows `update_muon`, which leaves codes alone since a group may span two matrices.
void update_momentum(const Entry& entry, const MuonSettings& settings);

}  // namespace mso
