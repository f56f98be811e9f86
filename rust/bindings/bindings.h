/* SPDX-License-Identifier: GPL-2.0 */
/* The input of bindgen. */

#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_mad_ctl.h>
#include <rdma/ib_mad_ext.h>
#include <rdma/ib_smi.h>
#include <rdma/ib_sysfs.h>
#include <rdma/ib_user_mad_ext.h>
#include <rdma/ib_verbs.h>

/* For struct ib_client_nl_info, which only ib_core's private header defines. */
#include "core_priv.h"

#include "../compat/helpers.h"
#include "helpers.h"
