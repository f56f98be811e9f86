// SPDX-License-Identifier: GPL-2.0

//! Tests of stock drivers, OpenSM and the diagnostics, on emulated HCAs.

pub mod cases;

use testbed::{checks, cluster, dump, mad, Cluster};
