// SPDX-License-Identifier: GPL-2.0

#define HELPER(type, name, parameters, ...) \
	type rdma_helper_##name parameters; \
	type rdma_helper_##name parameters { __VA_ARGS__; }

#include "helpers.h"
