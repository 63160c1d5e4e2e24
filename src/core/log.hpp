// Messages for the process's logger. No call that moves rows has any.
#pragma once

#include "expertway/log.hpp"

namespace expertway {

void write_log(LogLevel level, std::string_view message);

}  // namespace expertway
