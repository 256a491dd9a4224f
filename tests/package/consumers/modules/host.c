int sum_of_squares(void);

int main(void) {
  return sum_of_squares() == 14 ? 0 : 1;
}
