#pragma once

constexpr int threads = 64;
