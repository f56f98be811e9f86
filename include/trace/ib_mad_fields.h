/* SPDX-License-Identifier: GPL-2.0 */
/* The common MAD header, as the events of ib_mad and ib_umad record it. */
#ifndef _TRACE_IB_MAD_FIELDS_H
#define _TRACE_IB_MAD_FIELDS_H

#include <rdma/ib_mad.h>

#define IB_MAD_HEADER_FIELDS		\
	__field(u64, tid)		\
	__field(u32, attr_mod)		\
	__field(u16, attr_id)		\
	__field(u16, mad_status)	\
	__field(u8, base_version)	\
	__field(u8, mgmt_class)		\
	__field(u8, class_version)	\
	__field(u8, method)

#define IB_MAD_HEADER_ASSIGN(hdr)				\
	__entry->tid = be64_to_cpu((hdr)->tid);			\
	__entry->attr_mod = be32_to_cpu((hdr)->attr_mod);	\
	__entry->attr_id = be16_to_cpu((hdr)->attr_id);		\
	__entry->mad_status = be16_to_cpu((hdr)->status);	\
	__entry->base_version = (hdr)->base_version;		\
	__entry->mgmt_class = (hdr)->mgmt_class;		\
	__entry->class_version = (hdr)->class_version;		\
	__entry->method = (hdr)->method

#define IB_MAD_HEADER_FORMAT \
	"base_ver 0x%02x class 0x%02x class_ver 0x%02x method 0x%02x mad_status 0x%04x tid 0x%016llx attr_id 0x%04x attr_mod 0x%08x"

#define IB_MAD_HEADER_VALUES								\
	__entry->base_version, __entry->mgmt_class, __entry->class_version,		\
	__entry->method, __entry->mad_status, __entry->tid, __entry->attr_id, __entry->attr_mod

#endif /* _TRACE_IB_MAD_FIELDS_H */
